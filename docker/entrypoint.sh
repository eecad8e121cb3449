# Links each path in TOKENBOOK_LINKS into the home folder, and runs tokenbook.
set -eu

for path in ${TOKENBOOK_LINKS:-}; do
  link="$TOKENBOOK_HOME/${path##*/}"
  if [ -e "$link" ] && [ ! -L "$link" ]; then
    echo "tokenbook: $link would hide $path. Move it there, or delete it." >&2
    exit 1
  fi
  ln -sfn "$path" "$link"
done

exec tokenbook "$@"
