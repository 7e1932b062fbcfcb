import pytest

from devtool import layers


@pytest.mark.parametrize(
    ("file", "header", "allowed"),
    [
        ("lib/Kernels/Attention/Forward.cpp", '"Target/Hopper/Tma.h"', False),
        ("lib/Kernels/Attention/Forward.cpp", '"../../Target/Cpu/Panels.h"', False),
        ("lib/Dialect/Tile/IR/Ops.h", '"mlir/Dialect/NVGPU/IR/NVGPUDialect.h"', False),
        ("lib/Target/Cpu/Forward.cpp", '"Kernels/Attention/Head.h"', False),
        ("lib/Kernels/Kernel.cpp", '"meshattn/Target/Passes.h"', False),
        ("lib/Target/Schedule.h", '"meshattn/Kernels/Kernel.h"', True),
        ("lib/Kernels/Kernel.cpp", '"Dialect/Tile/Builder/Tiles.h"', True),
        ("lib/Target/Cpu/Forward.cpp", '"Target/Cpu/Panels.h"', True),
    ],
)
def test_an_include_across_layers_is_named(tmp_path, capsys, file, header, allowed):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text(f"// A file.\n#include {header}\n")
    assert layers.check(tmp_path) == allowed
    assert (f"{file}:2:" in capsys.readouterr().out) != allowed
