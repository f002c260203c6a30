#!/usr/bin/env bash
# Packs a bundle with every wheel that a Jetson needs, for a board with no network.
# Run it from a source folder of dsa-edge, on any Linux or macOS machine that has a network.
#
#   devices/make-kit.sh BUNDLE KIT JETPACK     JETPACK is 6 or 7
#
# MACHINE (aarch64) and EXTRAS (jetson,cpu,serve) may be set, to make a kit for another kind of computer.
# A model that reads images gets the extra `vision` too.
set -euo pipefail

fail() { echo "Error: $*" >&2; exit 1; }

[ $# -eq 3 ] || fail "give three arguments: devices/make-kit.sh BUNDLE KIT JETPACK"
bundle=$1 kit=${2%/} machine=${MACHINE:-aarch64} extras=${EXTRAS:-jetson,cpu,serve}
source=$(cd "$(dirname "$0")/.." && pwd)
case $3 in
  # JetPack 6's own packages, such as OpenCV, are built for NumPy 1.
  6) python=3.10 glibc=35 numpy='numpy==1.26.*' ;;
  7) python=3.12 glibc=39 numpy='numpy>=2' ;;
  *) fail "JETPACK is 6 or 7, not '$3'." ;;
esac
[ -f "$bundle/manifest.json" ] || fail "$bundle is not a bundle. Make one with 'dsa-edge export'."
if grep -q '"vision": {' "$bundle/manifest.json"; then extras=$extras,vision; fi
[ ! -e "$kit" ] || fail "$kit exists. Remove it, or name another folder."

mkdir -p "$(dirname "$kit")"
work=$(cd "$(mktemp -d "$kit.partial-XXXXXX")" && pwd)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/kit/wheels"
python3 -m venv "$work/tools" >&2 || fail "python3 cannot make a venv. On Ubuntu, run 'sudo apt install python3-venv'."
pip() { "$work/tools/bin/pip" --quiet --disable-pip-version-check "$@"; }
pip install uv
"$work/tools/bin/uv" build --quiet --python "$work/tools/bin/python" --out-dir "$work/dist" "$source"
mv "$work"/dist/*.whl "$work/kit/wheels"

echo "Resolving for Python $python on $machine." >&2
# pip judges a dependency's conditions by the Python that runs it, so uv resolves for the board's.
wheel=$(cd "$work/kit/wheels" && echo dsa_edge-*.whl)
printf '%s\n' "dsa-edge[$extras] @ ./$wheel" "$numpy" |
  "$work/tools/bin/uv" pip compile - --directory "$work/kit/wheels" --quiet --no-header --no-annotate \
    --python "$work/tools/bin/python" --python-version "$python" --python-platform "$machine-manylinux_2_$glibc" \
    --only-binary :all: --no-emit-package dsa-edge >"$work/pinned.txt"
{ echo dsa-edge && cat "$work/pinned.txt"; } >"$work/kit/requirements.txt"

platforms=(--platform "manylinux2014_$machine" --platform "manylinux2010_$machine")
for minor in $(seq 17 "$glibc"); do platforms+=(--platform "manylinux_2_${minor}_$machine"); done
pip download --no-deps --only-binary :all: --python-version "$python" "${platforms[@]}" \
  --dest "$work/kit/wheels" --requirement "$work/pinned.txt" pip

cp -RPp "$bundle/." "$work/kit/bundle"
# A link that leads out of the bundle would lead nowhere on the board, so the kit gets what it leads to.
# One that leads back in, by whatever path, becomes relative. One that leads nowhere here may be meant for the board.
inside=$(cd "$bundle" && pwd -P)
(cd "$bundle" && find . -type l \( -lname '/*' -o -lname '*..*' \) -print0) | while IFS= read -r -d '' link; do
  link=${link#./}
  [ -e "$bundle/$link" ] || continue
  target=$(readlink -f "$inside/$link")
  rm "$work/kit/bundle/$link"
  if [[ $target/ == "$inside"/* ]]; then
    slashes=${link//[^\/]/}
    ln -s "${slashes//\//../}.${target#"$inside"}" "$work/kit/bundle/$link"
  elif [[ $inside == "${target%/}"/* ]]; then
    fail "$bundle/$link leads to $target, which holds the bundle itself. Remove the link."
  else
    cp -RLp "$target" "$work/kit/bundle/$link"
  fi
done
cp "$source/devices/install.sh" "$source/devices/Containerfile" "$work/kit"
cp -R "$source/power" "$work/kit/power"  # the unit, the udev rules, the tmpfiles entry and the policies
echo "$python $machine" >"$work/kit/target"
mv "$work/kit" "$kit"
echo "Wrote $kit. Copy it to the board, and run install.sh in it." >&2
