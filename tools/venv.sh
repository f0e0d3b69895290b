# Sourced by run.sh and test.sh as `. tools/venv.sh REQUIREMENTS`: makes .venv, installs what changed, activates it.
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
. .venv/bin/activate
if ! cat requirements*.txt | cmp -s - ".venv/installed-$1"; then
    python -m pip install --quiet -r "$1"
    cat requirements*.txt > ".venv/installed-$1"
fi
