echo "$1"; wc -c < "$2"
