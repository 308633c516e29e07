#!/bin/sh
if [ "$(./total.sh 1 2 39)" = 42 ]; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
