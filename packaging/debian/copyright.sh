#!/usr/bin/env bash
# Prints the package's copyright file: floodway's licences, and those of every crate that is linked into it.
set -euo pipefail
cd "$(dirname "$0")/../.."

apache=/usr/share/common-licenses/Apache-2.0
linked=$(cargo tree --locked --package floodway --edges normal,no-proc-macro --prefix none | cut -d' ' -f1,2)
# A line for each: name and version, licence, origin, folder.
crates=$(cargo metadata --locked --format-version 1 --filter-platform host-tuple | jq -r --arg linked "$linked" '
    ($linked | split("\n")) as $linked | .packages[] | "\(.name) v\(.version)" as $crate
    | select(.source and ($crate | IN($linked[])))
    | [$crate, .license // "see its text", .repository // "crates.io", (.manifest_path | rtrimstr("/Cargo.toml"))] | @tsv')

echo "floodway is under the MIT or the Apache 2.0 licence, at your choice, as is Rust's standard library in it."
echo "The Apache 2.0 licence is in $apache."
printf 'Its XDP program is also under the GPL 2.0, which is in /usr/share/common-licenses/GPL-2.\n\n'
cat LICENSE-MIT
printf '\nIt contains these crates. The licence files that they come with follow.\n\n'
awk -F'\t' '{ print $1 ": " $2 ", " $3 }' <<<"$crates"

shopt -s nullglob nocaseglob
while IFS=$'\t' read -r crate _ _ folder; do
    # libbpf-sys builds libbpf in, which floodway takes under the BSD licence.
    for file in "$folder"/{licen[cs]e,copying,copyright,notice}* "$folder"/libbpf/LICENSE.BSD*; do
        if [[ -f $file ]]; then printf '%s\t%s\n' "$crate" "$file"; fi
    done
done <<<"$crates" | awk -F'\t' -v apache="$apache" '
    # Debian wants a reference in place of these terms. What stands before and after them is kept.
    function without_apache_terms(text,    start) {
        start = match(text, /Apache License[ \t\r\n]+Version 2\.0, January 2004/)
        if (!start || !match(text, /such warranty or additional[ \t\r\n]+liability\.([ \t\r\n]+END OF TERMS AND CONDITIONS)?/)) return text
        return substr(text, 1, start - 1) "See " apache "." substr(text, RSTART + RLENGTH)
    }
    # Texts that differ only in their spacing are printed once.
    {
        text = ""
        while ((getline line <$2) > 0) text = text line "\n"
        close($2)
        text = without_apache_terms(text)
        words = text
        gsub(/[ \t\r\n]+/, "", words)
        if (words in number) users[number[words]] = users[number[words]] ", " $1
        else { number[words] = ++count; texts[count] = text; users[count] = $1 }
    }
    END { for (at = 1; at <= count; at++) printf "\n==== %s\n\n%s", users[at], texts[at] }'
