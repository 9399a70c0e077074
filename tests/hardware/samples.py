"""Small outputs in the vendors' formats, of cards that the saved ones do not include."""

import json

MIB, GIB = 2**20, 2**30


def uuid(index):
    return f"GPU-{index}a{index}b0000-1111-2222-3333-444444444444"


def nvidia_card(index, *, name="NVIDIA L40S", used=500, processes=(), extra=""):
    listed = "".join(
        f"<process_info><pid>{pid}</pid><type>{kind}</type><process_name>{program}</process_name>"
        f"<used_memory>{mib} MiB</used_memory></process_info>"
        for pid, kind, program, mib in processes
    )
    return f"""<gpu id="00000000:{0xE0 + index:02X}:00.0">
  <product_name>{name}</product_name><uuid>{uuid(index)}</uuid>{extra}
  <fb_memory_usage><total>46068 MiB</total><used>{used} MiB</used><free>{46000 - used} MiB</free></fb_memory_usage>
  <utilization><gpu_util>12 %</gpu_util></utilization><temperature><gpu_temp>41 C</gpu_temp></temperature>
  <gpu_power_readings><power_draw>80.50 W</power_draw><current_power_limit>350.00 W</current_power_limit>
  </gpu_power_readings><processes>{listed}</processes>
</gpu>"""


def nvidia_xml(*cards):
    head = "<driver_version>560.35.03</driver_version><cuda_version>12.6</cuda_version>"
    return f'<?xml version="1.0" ?>\n<nvidia_smi_log>{head}{"".join(cards)}</nvidia_smi_log>\n'


MIG = "<mig_mode><current_mig>Enabled</current_mig></mig_mode><mig_devices>{}</mig_devices>".format(
    "<mig_device><fb_memory_usage><total>9728 MiB</total><used>8 MiB</used></fb_memory_usage></mig_device>" * 2
)
MIG_LIST = f"""GPU 0: NVIDIA A30 (UUID: {uuid(0)})
  MIG 1g.10gb     Device  0: (UUID: MIG-aaaa)
  MIG 1g.10gb     Device  1: (UUID: MIG-bbbb)
"""

NVIDIA_CSV = "name, memory.total [MiB], compute_cap\nTesla P40, 24576 MiB, 6.1\nTesla P40, 24576 MiB, 6.1\n"

NVIDIA_TABLE = """\
| NVIDIA-SMI 550.54.15              Driver Version: 550.54.15      CUDA Version: 12.4     |
|=========================================+========================+======================|
|   0  NVIDIA GeForce RTX 4070      WDDM  |   00000000:01:00.0  On |                  N/A |
|  0%   44C    P8              9W /  200W |     911MiB /  12282MiB |      3%      Default |
|                                         |                        |                  N/A |
"""


def mb(value):
    return {"value": value, "unit": "MB"}


def amd_static(count):
    asic = {"market_name": "AMD Instinct MI325X", "target_graphics_version": "gfx942"}
    cards = [
        {
            "gpu": index,
            "asic": asic | {"asic_serial": f"0xAB{index}"},
            "bus": {"bdf": f"0000:e{index}:00.0"},
            "vram": {"size": mb(262128)},
            "limit": {"ppt0": {"socket_power_limit": {"value": 1000, "unit": "W"}}},
        }
        for index in range(count)
    ]
    return json.dumps(cards)


AMD_METRIC = json.dumps(
    {
        "gpu_data": [
            {
                "gpu": 0,
                "usage": {"gfx_activity": {"value": 55, "unit": "%"}},
                "power": {"socket_power": {"value": 410, "unit": "W"}},
                "temperature": {"edge": "N/A", "hotspot": {"value": 61, "unit": "C"}},
                "mem_usage": {"used_vram": mb(1024)},
            }
        ]
    }
)
AMD_PROCESS = json.dumps(
    [
        {"gpu": 0, "process_list": [{"process_info": {"pid": 4999999, "memory_usage": {"vram_mem": mb(512)}}}]},
        {"gpu": 1, "process_list": [{"process_info": "No running processes detected"}]},
    ]
)
ROCM_APU = "WARNING: a device is in a low-power state\n" + json.dumps(
    {
        "card0": {
            "Card Series": "AMD Radeon 780M",
            "GFX Version": "gfx1103",
            "VRAM Total Memory (B)": str(512 * MIB),
            "GTT Total Memory (B)": str(2 * GIB),
        }
    }
)

_ARC = {"device_id": 0, "device_name": "Intel(R) Arc(TM) B580 Graphics", "device_type": "GPU"}
XPU_LIST = json.dumps({"device_list": [_ARC]})
XPU_DEVICE = json.dumps(_ARC | {"memory_physical_size_byte": str(12 * GIB), "driver_version": "1.6"})
XPU_STATS = json.dumps(
    {
        "device_level": [{"metrics_type": "XPUM_STATS_POWER", "value": 35.5}],
        "tile_level": [{"data_list": [{"metrics_type": "XPUM_STATS_MEMORY_USED", "value": 100}]}] * 2,
    }
)
XPU_PS = json.dumps(
    {
        "device_util_by_proc_list": [
            {"device_id": 0, "process_id": 4999998, "process_name": "xpu-smi", "mem_size": 1},
            {"device_id": 0, "process_id": 4999999, "process_name": "python", "mem_size": 2048},
        ]
    }
)

SYSCTL = f"hw.memsize: {2 * GIB}\nhw.physicalcpu: 8\nhw.optional.neon: 1\nmachdep.cpu.brand_string: Apple M1\n"
IOREG = (
    '"PerformanceStatistics" = {"In use system memory (driver)"=0,"Device Utilization %"=9,"In use system memory"=4096}'
)
TEGRASTATS = "RAM 100/30536MB (lfb 4x4MB) GR3D_FREQ 1%\nRAM 2000/30536MB (lfb 4x4MB) GR3D_FREQ 37%@[611] GPU@45.5C\n"
