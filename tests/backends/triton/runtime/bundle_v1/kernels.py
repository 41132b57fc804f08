import triton
import triton.language as tl


@triton.jit
def add(x, y):
    """LLVM makes it a plain addition, but only after Triton has looked for sums of products."""
    return tl.fma(x, 1.0, y)


@triton.jit
def float_sum(x, AXIS: tl.constexpr):
    """With three axes, Triton may turn a float32 sum of products into a `tl.dot`, and in 3.6 that is in TF32."""
    return tl.sum(x, AXIS) if len(x.shape) < 3 else tl.reduce(x, AXIS, add)


@triton.jit
def kernel0(in0, out0):
    i = tl.arange(0, 8)
    i_mask = i < 6
    v0 = tl.load(in0 + (-2 * i), mask=i_mask)
    v1 = v0 + 1
    tl.debug_barrier()
    tl.store(out0 + (-2 * i), v1, mask=i_mask)


@triton.jit
def kernel1(in0, out0, out1, B, BLOCK_I: tl.constexpr, BLOCK_J: tl.constexpr, BLOCK_K: tl.constexpr, INDEX: tl.constexpr):
    total0 = tl.full([BLOCK_J], 9223372036854775807, tl.int64)
    total1 = tl.full([BLOCK_J], -9223372036854775808, tl.int64)
    for j_start in range(tl.cast(0, INDEX), B // 8192, BLOCK_J):
        j = j_start + tl.arange(0, BLOCK_J).to(INDEX)
        j_mask = j < B // 8192
        total2 = tl.full([BLOCK_J, BLOCK_K], 9223372036854775807, tl.int64)
        total3 = tl.full([BLOCK_J, BLOCK_K], -9223372036854775808, tl.int64)
        for k_start in range(tl.cast(0, INDEX), tl.cast(8192, INDEX), BLOCK_K):
            k = k_start + tl.arange(0, BLOCK_K).to(INDEX)
            v0 = tl.load(in0 + (8192 * j[:, None] + k[None, :]), mask=j_mask[:, None])
            v1 = tl.minimum(total2, v0)
            v2 = tl.maximum(total3, v0)
            total2, total3 = v1, v2
        v3 = tl.min(total2, 1)
        v4 = tl.max(total3, 1)
        v5 = tl.where(j_mask, v3, 9223372036854775807)
        v6 = tl.minimum(total0, v5)
        v7 = tl.where(j_mask, v4, -9223372036854775808)
        v8 = tl.maximum(total1, v7)
        total0, total1 = v6, v8
    v9 = tl.min(total0, 0)
    v10 = tl.max(total1, 0)
    total4 = tl.full([BLOCK_I], 9223372036854775807, tl.int64)
    total5 = tl.full([BLOCK_I], -9223372036854775808, tl.int64)
    for i_start in range(tl.cast(0, INDEX), -8192 * (B // 8192) + B, BLOCK_I):
        i = i_start + tl.arange(0, BLOCK_I).to(INDEX)
        i_mask = i < -8192 * (B // 8192) + B
        v11 = tl.load(in0 + (8192 * (B // 8192) + i), mask=i_mask)
        v12 = tl.where(i_mask, v11, 9223372036854775807)
        v13 = tl.minimum(total4, v12)
        v14 = tl.where(i_mask, v11, -9223372036854775808)
        v15 = tl.maximum(total5, v14)
        total4, total5 = v13, v15
    v16 = tl.min(total4, 0)
    v17 = tl.max(total5, 0)
    v18 = tl.minimum(v9, v16)
    v19 = v18 < -7
    v20 = tl.maximum(v10, v17)
    v21 = 6 < v20
    v22 = v19 | v21
    v23 = tl.where(v19, v18, v20)
    tl.store(out0, v23)
    tl.store(out1, v22.to(tl.int8))


@triton.jit
def kernel2(in0, in1, in2, out0, B, BLOCK_I: tl.constexpr, INDEX: tl.constexpr):
    pid = tl.program_id(0).to(INDEX)
    j = tl.arange(0, 8).to(INDEX)
    j_mask = j < 5
    v0 = tl.load(in2)
    i = BLOCK_I * pid + tl.arange(0, BLOCK_I).to(INDEX)
    i_mask = i < B
    v1 = tl.load(in0 + i, mask=i_mask)
    v2 = v1 < 0
    v3 = v1 + 7
    v4 = tl.where(v2, v3, v1)
    v5 = tl.minimum(v4, tl.full([], 6, tl.int64))
    v6 = tl.maximum(v5, tl.full([], 0, tl.int64))
    g = v6.to(INDEX)
    v7 = tl.load(in1 + (5 * g[:, None] + j[None, :]), mask=i_mask[:, None] & j_mask[None, :])
    v8 = v7.to(tl.float32)
    v9 = v8 * v0
    tl.store(out0 + (5 * i[:, None] + j[None, :]), v9, mask=i_mask[:, None] & j_mask[None, :])


@triton.jit
def kernel3(in0, out0, B, BLOCK_I: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_L: tl.constexpr, INDEX: tl.constexpr):
    j = tl.arange(0, 8).to(INDEX)
    j_mask = j < 5
    total0 = tl.full([BLOCK_K], 0.0, tl.float32)
    total1 = tl.full([BLOCK_K], 0.0, tl.float32)
    for r in range(tl.cast(0, INDEX), B // 1024, 8 * BLOCK_K):
        total2 = tl.full([BLOCK_K], 0.0, tl.float32)
        total3 = total0
        total4 = total1
        for k_start in range(r, tl.minimum(B // 1024, 8 * BLOCK_K + r), BLOCK_K):
            k = k_start + tl.arange(0, BLOCK_K).to(INDEX)
            k_mask = k < B // 1024
            total5 = tl.full([BLOCK_K, BLOCK_L, 8], 0.0, tl.float32)
            total6 = tl.full([BLOCK_K, BLOCK_L, 8], 0.0, tl.float32)
            for r1 in range(tl.cast(0, INDEX), tl.cast(1024, INDEX), 8 * BLOCK_L):
                total7 = tl.full([BLOCK_K, BLOCK_L, 8], 0.0, tl.float32)
                total8 = total5
                total9 = total6
                for l_start in range(r1, tl.minimum(1024, 8 * BLOCK_L + r1), BLOCK_L):
                    l = l_start + tl.arange(0, BLOCK_L).to(INDEX)
                    v0 = tl.load(in0 + (5120 * k[:, None, None] + 5 * l[None, :, None] + j[None, None, :]), mask=k_mask[:, None, None] & j_mask[None, None, :])
                    v1 = tl.where(j_mask[None, None, :], v0, 0.0)
                    v2 = total7 + v1
                    total7 = v2
                v3 = total8 + total7
                v4 = v3 - total8
                v5 = total7 - v4
                v6 = total9 + v5
                total5, total6 = v3, v6
            v7 = total5 + total6
            v8 = v7 == v7
            v9 = tl.where(v8, v7, total5)
            v10 = float_sum(v9, 2)
            v11 = float_sum(v10, 1)
            v12 = tl.where(k_mask, v11, 0.0)
            v13 = total2 + v12
            total2 = v13
        v14 = total3 + total2
        v15 = v14 - total3
        v16 = total2 - v15
        v17 = total4 + v16
        total0, total1 = v14, v17
    v18 = total0 + total1
    v19 = v18 == v18
    v20 = tl.where(v19, v18, total0)
    v21 = float_sum(v20, 0)
    total10 = tl.full([BLOCK_I, 8], 0.0, tl.float32)
    total11 = tl.full([BLOCK_I, 8], 0.0, tl.float32)
    for r2 in range(tl.cast(0, INDEX), -1024 * (B // 1024) + B, 8 * BLOCK_I):
        total12 = tl.full([BLOCK_I, 8], 0.0, tl.float32)
        total13 = total10
        total14 = total11
        for i_start in range(r2, tl.minimum(-1024 * (B // 1024) + B, 8 * BLOCK_I + r2), BLOCK_I):
            i = i_start + tl.arange(0, BLOCK_I).to(INDEX)
            i_mask = i < -1024 * (B // 1024) + B
            v22 = tl.load(in0 + (5120 * (B // 1024) + 5 * i[:, None] + j[None, :]), mask=i_mask[:, None] & j_mask[None, :])
            v23 = i_mask[:, None] & j_mask[None, :]
            v24 = tl.where(v23, v22, 0.0)
            v25 = total12 + v24
            total12 = v25
        v26 = total13 + total12
        v27 = v26 - total13
        v28 = total12 - v27
        v29 = total14 + v28
        total10, total11 = v26, v29
    v30 = total10 + total11
    v31 = v30 == v30
    v32 = tl.where(v31, v30, total10)
    v33 = float_sum(v32, 0)
    v34 = float_sum(v33, 0)
    v35 = v21 + v34
    tl.store(out0, v35)


@triton.jit
def kernel4(in0, out0, BLOCK_I: tl.constexpr):
    pid = tl.program_id(0)
    i = BLOCK_I * pid + tl.arange(0, BLOCK_I)
    i_mask = i < 66000
    v0 = tl.load(in0 + i, mask=i_mask) != 0
    v1 = v0.to(tl.float32)
    v2 = v1 * 0.5
    tl.store(out0 + i, v2, mask=i_mask)
