"""Runs one benchmark, from the repository root: python -m benchmarks NAME [options]."""

import ast
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).parent
GROUPS = ("parameters", "diagnostics", "imaging", "seismic", "performance", ".")


def find_benchmarks():
    """Return the path of each module in `GROUPS` that runs as a script, by its name."""
    paths = (path for group in GROUPS for path in sorted((ROOT / group).glob("[!_]*.py")))
    return {path.stem: path for path in paths if '"__main__"' in path.read_text(encoding="utf-8")}


def format_usage(benchmarks):
    """Return each benchmark's summary, read without importing its optional dependencies."""
    lines = ["usage: python -m benchmarks NAME [options | --help]", ""]
    for name, path in benchmarks.items():
        docstring = ast.get_docstring(ast.parse(path.read_text(encoding="utf-8")))
        lines.append(f"{name:<16}{docstring.splitlines()[0]}")
    return "\n".join(lines)


def main():
    benchmarks = find_benchmarks()
    name = sys.argv.pop(1) if len(sys.argv) > 1 else "--help"
    if name in ("-h", "--help"):
        print(format_usage(benchmarks))
    elif name not in benchmarks:
        sys.exit(f"No benchmark is named {name!r}. Choose from {', '.join(benchmarks)}.")
    else:
        module = ".".join(benchmarks[name].relative_to(ROOT.parent).with_suffix("").parts)
        runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
