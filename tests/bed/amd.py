"""An AMD server as sysfs shows it, made from a few parameters."""

from bed import machines, simgpu

MIB = 1 << 20
NODES = "class/kfd/kfd/topology/nodes"


def lines(**fields):
    return "\n".join(f"{name} {value}" for name, value in fields.items())


class AmdServer:
    """`kfd_order` lists the cards as HIP counts them. A card's hive is its NUMA node's."""

    def __init__(self, lab, kfd_order=(2, 3, 1, 0), partitions=1, card_mib=196592, idle_mib=283):
        lab.install(machines.runnable(0))
        self.root, self.idle_mib, self.partitions = lab.sim / "sys", idle_mib, partitions
        cpu_nodes = len(set(machines.real_cpus()))
        for node in range(cpu_nodes):
            simgpu.write(self.root / NODES, {f"{node}/properties": lines(simd_count=0)})
        self.node_of, count = {}, len(kfd_order)
        for card in kfd_order:
            for part in range(partitions):
                self.node_of[card * partitions + part] = node = cpu_nodes + len(self.node_of)
                properties = lines(
                    simd_count=304,
                    location_id=(0x10 + card) << 8 | part,
                    unique_id=0xA0 + card,
                    hive_id=1 + card * 2 // count,
                )
                link = lines(type=2, node_to=card * cpu_nodes // count)
                files = {"properties": properties, "gpu_id": node, "io_links/0/properties": link}
                simgpu.write(self.root / NODES / str(node), files)
            files = {"product_name": "AMD Instinct", "mem_info_vram_total": card_mib * MIB}
            simgpu.write(self.card(card), files | {"numa_node": -1})
            self.use(card * partitions, 0)

    def card(self, number):
        return self.root / f"bus/pci/devices/0000:{0x10 + number:02x}:00.0"

    def use(self, gpu, mib, pid=None):
        used = {"mem_info_vram_used": (self.idle_mib + mib) * MIB, "gpu_busy_percent": 0}
        simgpu.write(self.card(gpu // self.partitions), used)
        for index, node in self.node_of.items() if pid else ():
            size = mib * MIB * (index == gpu)
            simgpu.write(self.root / f"class/kfd/kfd/proc/{pid}", {f"vram_{node}": size})
