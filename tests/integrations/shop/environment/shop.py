#!/usr/bin/env python3
"""`shop serve` is the web service. `shop order ITEM COUNT` and `shop report` are its clients."""

import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.request import urlopen


def sql(query, **values):
    [psql] = Path("/usr/lib/postgresql").glob("*/bin/psql")
    variables = [f"--set={name}={value}" for name, value in values.items()]
    argv = [psql, "--host=db", "--username=shop", "--set=ON_ERROR_STOP=1", "-qAt", *variables]
    return subprocess.check_output(argv, input=query, text=True).strip()


def redis(*command):
    return subprocess.check_output(["redis-cli", "-h", "cache", *command], text=True).strip()


class Shop(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/order/"):
            item, count = self.path.split("/")[2:]
            sql("insert into orders values (:'item', :'count')", item=item, count=count)
            redis("incr", "orders")
        totals = sql("select item || '=' || sum(count) from orders group by item")
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{totals} orders={redis('get', 'orders')}".encode())


if sys.argv[1] == "serve":
    # Either fails at once if this service was started too soon.
    sql("select from orders")
    redis("set", "orders", "0")
    HTTPServer(("", 80), Shop).serve_forever()
print(urlopen("http://web/" + "/".join(sys.argv[1:])).read().decode())
