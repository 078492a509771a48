import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import twistflow

API_PAGE = Path(__file__).parents[1] / "docs" / "api.md"


def test_every_exported_name_imports():
    assert all(getattr(twistflow, name).__name__ == name for name in twistflow.__all__)


def test_importing_the_package_does_not_import_pytorch():
    code = "import sys, twistflow; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_every_member_on_the_api_page_exists():
    entries = re.findall(r"::: (\S+)\n +options:\n +members: \[(.*)\]", API_PAGE.read_text("utf-8"))
    assert entries
    for path, members in entries:
        cls = pkgutil.resolve_name(path)
        assert set(members.split(", ")) <= {*dir(cls), *getattr(cls, "__dataclass_fields__", ())}
