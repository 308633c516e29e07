#!/bin/sh
# Like those of database images, it first runs the server only to set it up, where no other service can reach it.
set -e
initdb --username=shop --auth=trust --wal-segsize=1 --no-locale
echo "host all all all trust" >>"$PGDATA/pg_hba.conf"
pg_ctl --wait --options="-c listen_addresses=''" start
createdb shop
psql --file=/schema.sql
pg_ctl --wait stop
exec "$@" -c listen_addresses='*'
