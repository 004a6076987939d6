"""The inventory on the page: what most hosts have, who differs, and every serial number."""

from collections.abc import Sequence

from trainmark.analysis.accept.traits import link_text, nvlinks, port_state, traits
from trainmark.report.pages.blocks import UNKNOWN, Block, Column, Facts, Table
from trainmark.report.pages.words import Words
from trainmark.spec.cluster import name_some
from trainmark.spec.inventory import HostInventory, PcieLink

# Of one trait. The folded tables and the JSON document have the rest.
_MOST_VARIANTS = 6


def blocks(inventories: Sequence[HostInventory], say: Words) -> list[Block]:
    if not inventories:
        return []
    found = {each.host: traits(each) for each in inventories}
    usual, others = {}, []
    for title in dict.fromkeys(title for each in found.values() for title in each):
        hosts: dict[str, list[str]] = {}
        for name, own in found.items():
            hosts.setdefault(own.get(title, UNKNOWN), []).append(name)
        first, *rest = sorted(hosts, key=lambda value: -len(hosts[value]))
        usual[say.text(title)] = say.text(first)
        shown = [(say.text(value), hosts[value]) for value in rest[:_MOST_VARIANTS]]
        if left := [name for value in rest[_MOST_VARIANTS:] for name in hosts[value]]:
            shown.append((say("other values"), left))
        others += [
            [say.text(title), value, say.text(name_some(names)), say.text(first)] for value, names in shown
        ]
    page: list[Block] = []
    if others:
        titles = [say("Item"), say("Found"), say("On hosts"), say("Most hosts have")]
        page += [say("Most of the {:,} hosts have this.", len(found)), Facts(usual)]
        page += [say("These hosts differ."), *_table(titles, others)]
    else:
        page += [say("All {:,} hosts have this.", len(found))] if inventories[1:] else []
        page.append(Facts(usual))
    return page + _serials(inventories, say)


def _serials(inventories: Sequence[HostInventory], say: Words) -> list[Block]:
    hosts = [[each.host, each.product, each.serial, each.bios] for each in inventories if each.serial]
    gpus = [
        [
            *(each.host, str(gpu.index), gpu.name, gpu.serial, gpu.uuid, gpu.part_number, gpu.vbios),
            f"{gpu.power_limit_w:g} W" if gpu.power_limit_w else None,
            *(_link(gpu.pcie), nvlinks(gpu)),
        ]
        for each in inventories
        for gpu in each.gpus
    ]
    adapters = [
        [
            *(each.host, adapter.name, adapter.model, adapter.board, adapter.address, adapter.firmware),
            *(_link(adapter.pcie), ", ".join(map(port_state, adapter.ports))),
        ]
        for each in inventories
        for adapter in each.adapters
    ]
    host, model, serial, board = say("Host name"), say("Product"), say("Serial number"), say("Part number")
    gpu_titles = [host, "GPU", model, serial, "UUID", board, "VBIOS", say("Power limit"), "PCIe", "NVLink"]
    adapter_titles = [host, say("Adapter"), model, board, say("GUID or MAC"), say("Adapter firmware"), "PCIe"]
    return [
        *_table([host, model, serial, "BIOS"], hosts, say("Every server ({:,})", len(hosts))),
        *_table(gpu_titles, gpus, say("Every GPU ({:,})", len(gpus))),
        *_table(
            [*adapter_titles, say("Network ports")], adapters, say("Every adapter ({:,})", len(adapters))
        ),
    ]


def _link(link: PcieLink | None) -> str | None:
    return f"{link.bus_id} {link_text(link.generation, link.width)}".strip() if link else None


def _table(titles: list[str], rows: Sequence[Sequence[str | None]], folded: str | None = None) -> list[Block]:
    columns = [
        Column(title, [row[place] or UNKNOWN for row in rows], is_text=True)
        for place, title in enumerate(titles)
    ]
    return [Table.of_known(columns, folded) if folded else Table(columns)] if rows else []
