"""`arax status`."""

import argparse
import json
import os
from typing import Any

import arax_client as arax
from arax_cli.display import plain, print_table, size
from arax_client.address import configured_address, own_address


def fetch(address: str | None) -> dict[str, Any]:
    """Asking never starts a server."""
    address = configured_address(address)
    with arax.connect(own_address() if address is None else address, name="arax status", shared_memory=False):
        return arax.status()


def run(arguments: argparse.Namespace) -> int:
    report = fetch(arguments.address)
    report["clients"] = [client for client in report["clients"] if client["pid"] != os.getpid()]
    if arguments.json:
        print(json.dumps(report, indent=2))
        return 0
    print(f"Server at {plain(report['address'])}, process {report['pid']}, up {report['uptime']:.0f} s")
    print(f"{report['engine_restarts']} engine restarts, {report['helper_crashes']} helper crashes\n")
    print_table(
        ("Device", "What", ">Memory", ">Tasks", ">Busy"),
        (
            (
                device["name"],
                device["description"],
                "uses the host's"
                if device["in_place"] and device["kind"] != "host"
                else f"{size(device['memory_used'])} of {size(device['memory_limit'])}",
                f"{device['tasks']:,}",
                f"{device['busy_seconds']:.2f} s",
            )
            for device in report["devices"]
        ),
    )
    if report["clients"]:
        counts = ("pid", "priority", "queues", "buffers", "pending", "tasks")
        print_table(
            ("Client", *(f">{name.capitalize()}" for name in counts), ">Data"),
            (
                (each["name"], *map(each.get, counts), size(each["buffer_bytes"]))
                for each in report["clients"]
            ),
        )
    else:
        print("No clients.\n")
    print_transfers(report["transfers"])
    print("Kernels:", ", ".join(plain(kernel["name"]) for kernel in report["kernels"]))
    return 0


def print_transfers(transfers: dict[str, dict[str, int]]) -> None:
    print_table(
        ("Transfers", ">Count", ">Data"),
        (
            (kind.replace("_", " "), f"{each['count']:,}", size(each["bytes"]))
            for kind, each in transfers.items()
        ),
    )
