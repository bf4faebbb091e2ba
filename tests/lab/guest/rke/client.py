"""Calls the application on every node, and writes to the API, until the file `enough` is there: python3 client.py NAME=ADDRESS…

Like a load balancer, it does not count on a node that is cordoned. It prints what it saw as JSON.
"""

import json
import os
import ssl
import sys
import threading
import time
import urllib.request

nodes = dict(argument.split("=") for argument in sys.argv[1:])
tls = ssl.create_default_context()
tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
tls.load_cert_chain("kube-admin.pem", "kube-admin-key.pem")
seen = {"answered": 0, "lost": [], "written": [], "longest_gap": 0.0}
last_cordoned = dict.fromkeys(nodes, 0.0)
servers = list(nodes.values())


def api(path, body=None):
    for _ in servers:
        request = urllib.request.Request(f"https://{servers[0]}:6443/api/v1/{path}", headers={"Content-Type": "application/json"})
        try:
            return json.load(urllib.request.urlopen(request, body and json.dumps(body).encode(), 1, context=tls))
        except (OSError, ValueError):
            servers.append(servers.pop(0))
    return None


def write():
    last, number = time.time(), 0
    while not os.path.exists("enough") and not os.path.exists("no-more-writes"):
        number += 1
        if api("namespaces/default/secrets", {"metadata": {"name": f"write-{number}"}, "stringData": {"number": str(number)}}):
            seen["written"].append(f"write-{number}")
            seen["longest_gap"], last = max(seen["longest_gap"], time.time() - last), time.time()
        for node in (api("nodes") or {"items": []})["items"]:
            if node["spec"].get("unschedulable"):
                last_cordoned[node["metadata"]["name"]] = time.time()
        time.sleep(0.4)


def call(name):
    while not os.path.exists("enough"):
        began = time.time()
        try:
            urllib.request.urlopen(f"http://{nodes[name]}:30080/", timeout=4).read()
            seen["answered"] += 1
        except OSError as error:
            if last_cordoned[name] < began - 1:
                seen["lost"].append(f"{time.strftime('%T', time.localtime(began))} {name}: {error}")
        time.sleep(0.25)


threads = [threading.Thread(target=write)] + [threading.Thread(target=call, args=[name]) for name in nodes]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
print(json.dumps(seen))
