import triton
import triton.language as tl


@triton.jit
def floor_index(a, b):
    """`a // b` as Python has it, for a positive `b`. Triton's is right only for an `a` that is not negative."""
    flip = tl.where(a < 0, a - a - 1, 0)
    return (a ^ flip) // b ^ flip


@triton.jit
def kernel0(out0):
    tl.store(out0, tl.full([], 0, tl.int32))


@triton.jit
def kernel1(out0):
    tl.store(out0, tl.full([], 0, tl.int64))


@triton.jit
def kernel2(in0, in1, out0, out1, B, INDEX: tl.constexpr):
    v0 = tl.load(in1)
    v1 = tl.cast(B - 1, tl.int64)
    v2 = tl.minimum(v0, v1)
    v3 = tl.maximum(v2, tl.full([], 0, tl.int64))
    g = v3.to(INDEX)
    v4 = tl.load(in0 + g, mask=B >= 1)
    v5 = v4 < -3
    v6 = 2 < v4
    v7 = v5 | v6
    tl.store(out0, v7.to(tl.int8))
    tl.store(out1, v4)


@triton.jit
def kernel3(in0, in1, in2, out0):
    v0 = tl.load(in0)
    v1 = v0 < 0
    v2 = v0 + 3
    v3 = tl.where(v1, v2, v0)
    v4 = tl.minimum(v3, tl.full([], 2, tl.int64))
    v5 = tl.maximum(v4, tl.full([], 0, tl.int64))
    g = v5.to(tl.int32)
    v6 = tl.load(in1 + g)
    v7 = tl.load(in2)
    v8 = v7 + v6
    tl.debug_barrier()
    tl.store(out0, v8)


@triton.jit
def kernel4(in0, out0):
    v0 = tl.load(in0)
    v1 = v0 + 1
    tl.debug_barrier()
    tl.store(out0, v1)


@triton.jit
def kernel5(in0, out0):
    v0 = tl.load(in0)
    v1 = 9 < v0
    tl.store(out0, v1.to(tl.int8))


@triton.jit
def kernel6(in0, out0):
    v0 = tl.load(in0)
    v1 = floor_index(v0, 2)
    tl.debug_barrier()
    tl.store(out0, v1)


@triton.jit
def kernel7(in0, out0):
    v0 = tl.load(in0)
    v1 = 4 < v0
    tl.store(out0, v1.to(tl.int8))


@triton.jit
def kernel8(in0, in1, out0):
    i = tl.arange(0, 4)
    i_mask = i < 3
    v0 = tl.load(in0)
    v1 = tl.load(in1 + i, mask=i_mask)
    v2 = v1 + v0
    tl.store(out0 + i, v2, mask=i_mask)


@triton.jit
def kernel9(in0, in1, out0):
    i = tl.arange(0, 4)
    i_mask = i < 3
    v0 = tl.load(in0)
    v1 = tl.load(in1 + i, mask=i_mask)
    v2 = v1 - v0
    tl.store(out0 + i, v2, mask=i_mask)
