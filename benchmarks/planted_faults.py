"""Plants one privacy fault at a time in a copy of the package, and checks that tests catch it.

Run from the repository's root:  python -m benchmarks.planted_faults [word in a fault's name]
"""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent
FAULTS = {
    f"{path.stem}: {name}": fault
    for path in sorted(ROOT.glob("benchmarks/faults/*.toml"))
    for name, fault in tomllib.loads(path.read_text("utf-8")).items()
}


def survivors(fault: dict[str, str]) -> list[str]:
    """The fault's test functions of which no case fails."""
    with tempfile.TemporaryDirectory() as folder:
        for name in "tf_idp", "tests":
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        source = Path(folder, "tf_idp", fault["file"])
        source.write_text(source.read_text("utf-8").replace(fault["old"], fault["new"]), "utf-8")
        tests = [f"tests/{test}" for test in fault["tests"].split()]
        printed = subprocess.run(
            [sys.executable, "-m", "pytest", "--tb=no", "-q", *tests],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": folder},
            capture_output=True,
            text=True,
            check=False,
        ).stdout
    return [test for test in tests if f"FAILED {test}" not in printed]


def main() -> int:
    missed = 0
    for name, fault in FAULTS.items():
        if all(word in name for word in sys.argv[1:]):
            left = survivors(fault)
            missed += bool(left)
            print(f"MISSED  {name}: {', '.join(left)}" if left else f"caught  {name}", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
