#!/bin/sh
echo "$(whoami) $(wc -w <"$TEXT")" >~/count
