"""Host TMA descriptors. The recording driver's maps depend on every argument of the encoder."""

import pytest
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia import hopper

from fastlaunch.testing import Buffer
from fastlaunch.triton_backend import versions

import features
from oracle import same_as_triton, same_error, same_launches
from samples import FLOAT16, FLOAT32, anything, copy_tile, descriptor, made_from

SMALL_TENSOR_FLAG = 1 << 64 + 21


def make():
    return triton.jit(copy_tile)


@pytest.mark.parametrize("capability", [(8, 0), *features.on_nvidia((9, 0), (10, 0))])
def test_shapes_types_and_padding(driver, each_target, capability):
    driver.capability = capability
    variants = [{}, {"shape": (4096, 512)}, {"block": (32, 64)}, {"padding": "nan"}, {"dtype": FLOAT32}]
    variants += [{"dtype": FLOAT32, "round_f32_to_tf32": True}] * versions.HAS_TF32_DESCRIPTORS
    same_launches(driver, make, *[(descriptor(**fields), descriptor(0x2000, **fields)) for fields in variants])


def test_every_rank(driver):
    descriptors = [descriptor(shape=(32,) * rank, block=(2,) * (rank - 1) + (16,)) for rank in range(1, 6)]
    same_launches(driver, lambda: triton.jit(anything), *[(each,) for each in descriptors])


def test_fields_are_read_on_every_launch(driver):
    def scenario():
        kernel, tile = make(), descriptor()
        changes = {"shape": [32, 48], "strides": (128, 1), "padding": "nan", "block_shape": [16, 32]}
        for field, value in {**changes, "base": Buffer(FLOAT32, 0x8000)}.items():
            kernel[(1,)](tile, tile)
            setattr(tile, field, value)
        tile.shape[0] = 16
        kernel[(1,)](tile, tile)

    assert len(set(same_as_triton(driver, scenario)[1])) == 6


def test_descriptors_in_tuples(fast):
    def make_nested():
        return made_from("pair", "pair[1][0].store([0, 0], pair[0].load([0, 0]))")

    arguments = (descriptor(), (descriptor(0x2000), 5))
    if features.HAS_DESCRIPTORS_IN_TUPLES:
        same_launches(fast, make_nested, (arguments,))
    elif features.ON_HIP:
        pytest.skip("Triton's launcher, which is made first, refuses the signature")
    else:  # stock Triton cannot launch it, but the parameters are those of the flat kernel
        make_nested()[(1,)](arguments)
        made_from("a, b, n", "b.store([0, 0], a.load([0, 0]))")[(1,)](arguments[0], *arguments[1])
        nested, flat = fast.take()
        assert nested.params == flat.params


@pytest.mark.skipif(not versions.FIXES_SMALL_TENSORS, reason="needs Triton 3.7")
@pytest.mark.parametrize(
    ("rows", "version", "cleared"),
    [(1023, 13000, True), (1025, 13000, False), (16, 13020, False), (3 << 23, 13000, False), (1 << 25, 13000, False)],
)
@pytest.mark.nvidia
def test_the_small_tensor_workaround(fast, rows, version, cleared):
    fast.version = version
    triton.jit(anything)[(1,)](descriptor(shape=(rows, 64)))
    assert bool(fast.take()[0].integer(0) & SMALL_TENSOR_FLAG) != cleared


def gluon_descriptor(swizzle=32, block=(16, 16), dtype=FLOAT16, bits=16, kind=hopper.TensorDescriptor, **layout):
    shared = gl.NVMMASharedLayout(swizzle, bits, rank=2, **layout)
    return kind(Buffer(dtype, 0x1000), [64, 128], [128, 1], list(block), shared)


@pytest.mark.nvidia
def test_gluon_descriptors_and_layouts(driver):
    descriptors = [gluon_descriptor(), gluon_descriptor(64, (16, 64)), gluon_descriptor(128, (16, 64))]
    same_launches(driver, lambda: gluon.jit(anything), *[(each,) for each in descriptors])


def test_gluon_layout_constexprs(driver):
    def fill(out, LAYOUT: gl.constexpr):
        gl.store(out + gl.arange(0, 512, layout=LAYOUT), 1.0)

    out = Buffer(FLOAT32)
    warp = triton.runtime.driver.active.get_current_target().warp_size
    calls = [(out, gl.BlockedLayout([size], [warp], [4], [0])) for size in (1, 4, 1)]
    assert len({launch.binary for launch in same_launches(driver, lambda: gluon.jit(fill), *calls)}) == 2


@pytest.mark.nvidia
def test_padded_fp4(driver):
    driver.capability = (10, 0)
    packed = gluon_descriptor(128, (16, 64), triton.language.uint8, 8, fp4_padded=True)
    same_launches(driver, lambda: gluon.jit(anything), (packed,))


@pytest.mark.skipif(not features.HAS_IM2COL, reason="needs Triton 3.8")
@pytest.mark.nvidia
def test_im2col(driver):
    def image(shape, strides, lower, upper, steps=None):
        layout = gl.NVMMASharedLayout(64, 16, rank=2)
        return hopper.TensorDescriptorIm2Col(
            Buffer(FLOAT16, 0x1000), shape, strides, [16, 32], layout, element_strides=steps,
            pixel_box_lower_corner=lower, pixel_box_upper_corner=upper,
        )  # fmt: skip

    images = [image([2, 8, 4, 32], [1024, 128, 32, 1], [-1, 0], [0, 2], steps) for steps in (None, [1, 2, 3, 1])]
    images.append(image([2, 8, 32], [256, 32, 1], [-1], [1]))
    same_launches(driver, lambda: gluon.jit(anything), *[(each,) for each in images])


@pytest.mark.parametrize(
    ("field", "value", "word"),
    [
        ("strides", [64, 2], "last stride"),
        ("strides", [65, 1], "multiples of 16"),
        ("shape", [0, 64], "tensor map"),
        ("shape", [64], "rank"),
        ("shape", [6.5, 64], "float"),
    ],
)
@pytest.mark.nvidia
def test_a_descriptor_that_was_edited_wrongly(driver, field, value, word):
    def bad(kernel):
        tile = descriptor()
        setattr(tile, field, value)
        kernel[(1,)](descriptor(), tile)

    same_error(driver, make, lambda kernel: kernel[(1,)](descriptor(), descriptor()), bad, "copy_tile", "'out'", word)


@pytest.mark.nvidia
def test_faults_that_triton_lets_through_are_refused(fast):
    kernel, huge, deep = triton.jit(anything), descriptor(shape=(2**31, 64)), descriptor()
    deep.shape, deep.strides, deep.block_shape = [16] * 6, [16] * 5 + [1], [1] * 5 + [16]
    fast.mark_pageable(0x9000)
    for bad, kind, words in [
        (huge, OverflowError, "does not fit i32"),
        (deep, ValueError, "rank 1 to 5"),
        (descriptor(0x9000), ValueError, "cpu tensor"),
    ]:
        with pytest.raises(kind, match=f"anything: argument 'value'.*{words}"):
            kernel[(1,)](bad)
    assert fast.take() == []
