# Sourced by the other scripts, from the repository's root: makes the virtual environment $VENV
# with $PYTHON, and installs the project with $EXTRAS unless that was done since the last change.
VENV=${VENV:-.venv}
installed="$VENV/installed-${EXTRAS:-base}"
if ! cmp -s pyproject.toml "$installed"; then
    echo "Installing into $VENV, which takes a minute or two." >&2
    "${PYTHON:-python3}" -m venv "$VENV"
    "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile \
        --editable ".${EXTRAS:+[$EXTRAS]}"
    case ${EXTRAS:-} in *test*transformers*)
        # The reference for DFlash. Its model needs none of the packages that it pins.
        "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile \
            --no-deps dflash==0.1.0
    esac
    cp pyproject.toml "$installed"
fi
