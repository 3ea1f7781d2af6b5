tail -c 4 "$1" | od -An -f | awk '{print ($1 > 3.5 ? $1 - 3.5 : 3.5 - $1)}'
