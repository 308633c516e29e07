#!/bin/bash
tmux new-session -d -s web "python3 -m http.server --bind 127.0.0.1 $PORT"
until (: <"/dev/tcp/127.0.0.1/$PORT") 2>/dev/null; do sleep 0.1; done
