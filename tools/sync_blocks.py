"""Copies a script's shared blocks over those of the same name in the scripts beside it.

python tools/sync_blocks.py train_gpt_golf.py    after editing a block there
python tools/sync_blocks.py --check              lists blocks whose copies differ
"""

import argparse
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"^# >>> shared: ([^\n]+)\n.*?^# <<< shared: \1$", re.MULTILINE | re.DOTALL)
MARKER = re.compile(r"^# (?:>>>|<<<) shared:", re.MULTILINE)


def blocks(script: Path) -> dict[str, str]:
    text = script.read_text("utf-8")
    found = {match[1]: match[0] for match in BLOCK.finditer(text)}
    if len(MARKER.findall(text)) != 2 * len(found):
        raise ValueError(f"{script} has a shared block that is unclosed, nested or there twice: mend its markers")
    return found


def differing(folder: Path) -> list[str]:
    first: dict[str, tuple[Path, str]] = {}
    problems = []
    for script in sorted(folder.glob("*.py")):
        for name, text in blocks(script).items():
            other, expected = first.setdefault(name, (script, text))
            if text != expected:
                problems.append(f"'{name}' differs between {other.name} and {script.name}")
    return problems


def sync(source: Path) -> list[Path]:
    """Returns the scripts that changed. None is written if any has broken markers."""
    wanted = blocks(source)
    present = {script: blocks(script) for script in sorted(source.parent.glob("*.py"))}
    stale = [script for script, its in present.items() if any(wanted.get(name, its[name]) != its[name] for name in its)]
    for script in stale:
        script.write_text(BLOCK.sub(lambda match: wanted.get(match[1], match[0]), script.read_text("utf-8")), "utf-8")
    return stale


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("script", nargs="?", type=Path, help="the script whose blocks are right")
    task.add_argument("--check", action="store_true", help="change nothing, and fail if copies differ")
    arguments = parser.parse_args()
    try:
        if arguments.check:
            sys.exit("\n".join(differing(ROOT)) or None)
        print("\n".join(f"updated {script}" for script in sync(arguments.script)) or "all copies were equal")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
