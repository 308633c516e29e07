#!/bin/bash
serves() {
    exec 3<>"/dev/tcp/127.0.0.1/$PORT" && printf 'GET / HTTP/1.0\r\n\r\n' >&3 && grep -q 'It works' <&3
}
if tmux has-session -t web && (serves); then echo 1; else echo 0; fi >/logs/verifier/reward.txt
