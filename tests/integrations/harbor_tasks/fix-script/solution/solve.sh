#!/bin/sh
sed -i 's/-gt 1/-gt 0/' total.sh
