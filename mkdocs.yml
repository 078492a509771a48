site_name: twistflow
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            inherited_members: true
            docstring_section_style: list
nav:
  - index.md
  - Tutorials: [curve.md, patients.md, ct.md, line.md]
  - Guides:
      - data.md
      - files.md
      - focus.md
      - answers.md
      - images.md
      - seismic.md
      - clusters.md
      - sbi.md
  - Checks: [verdicts.md, report.md, observation.md]
  - Reference: [method.md, reference.md, api.md, formats.md, benchmarks.md, field-benchmarks.md, contributing.md]
