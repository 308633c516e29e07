#!/bin/sh
if grep -qx 'writer 1000' /home/writer/count; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
