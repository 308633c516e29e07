#!/bin/bash
[ "$(shop report)" = "apple=3 orders=1" ] && reward=1 || reward=0
echo $reward >/logs/verifier/reward.txt
