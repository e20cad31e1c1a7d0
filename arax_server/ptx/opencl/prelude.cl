#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_int64_base_atomics
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#endif
#ifdef cl_khr_int64_extended_atomics
#pragma OPENCL EXTENSION cl_khr_int64_extended_atomics : enable
#endif

#define ALIGNED __attribute__((aligned(16)))
#define INLINE static inline __attribute__((always_inline))
// Not static, or the address of a local array is folded into it, where PoCL does not look for it.
#define OUTLINED __attribute__((noinline))
#define UNTYPED(T) typedef T __attribute__((may_alias)) any_##T;
UNTYPED(uchar) UNTYPED(ushort) UNTYPED(uint) UNTYPED(ulong) UNTYPED(float)

#define ASSUME(holds) if (!(holds)) __builtin_unreachable()
#define UNLIKELY(holds) __builtin_expect(holds, 0)
// Runs once. A vectoriser skips a loop that no lane enters, but runs a plain branch with an empty mask.
#define SELDOM(...) do { __VA_ARGS__ } while (get_global_offset(0));
#define FENCE() mem_fence(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

#define LOW_BITS 0x0101010101010101ul
INLINE uint lanes(local any_ulong *flags, int bit) {
    uint found = 0;
    #pragma unroll
    for (int i = 0; i < 4; i++) found |= ((flags[i] >> bit & LOW_BITS) * 0x0102040810204080ul >> 56) << 8 * i;
    return found;
}
INLINE uint count(local any_ulong *flags, uint threads) {
    uint total = 0;
    for (uint i = 0; i < (threads + 7) / 8; i++) total += popcount(flags[i]);
    return total;
}
INLINE uint alike(local ulong *tags, ulong tag) {
    uint found = 0;
    for (int lane = 0; lane < 32; lane++) found |= (uint)(tags[lane] == tag) << lane;
    return found;
}
static __attribute__((noinline)) bool may_move(local ulong *warp, ulong tag, bool all_at_barrier) {
    if (tag >> 32 < 3) return tag >> 32 == 2 || (tag && all_at_barrier);
    return !((uint)tag & ~alike(warp, tag) & ~alike(warp, 0));
}

// A CPU traps on what a GPU leaves unspecified.
#define DIVISION(T, U) \
    INLINE U divide_##U(U a, U b) { return b ? a / (b ? b : 1) : -1; } \
    INLINE U remainder_##U(U a, U b) { return b ? a % (b ? b : 1) : a; } \
    INLINE T divide_##T(T a, T b) { return b == -1 ? -(U)a : b ? a / ((U)b + 1 > 1 ? b : 1) : -1; } \
    INLINE T remainder_##T(T a, T b) { return b ? a % ((U)b + 1 > 1 ? b : 1) : a; }
DIVISION(int, uint) DIVISION(long, ulong)

INLINE ulong product24_uint(uint a, uint b) { return (ulong)(a & 0xFFFFFF) * (b & 0xFFFFFF); }
INLINE long product24_int(uint a, uint b) { return (long)((int)(a << 8) >> 8) * ((int)(b << 8) >> 8); }
INLINE ulong field(uint start, uint length) { return start > 63 ? 0 : (length > 63 ? ~0ul : (1ul << length) - 1) << start; }
INLINE ulong extract(ulong a, uint start, uint length, uint width, bool is_signed) {
    ulong kept = field(0, min(length, width - start));
    bool negative = is_signed && length && a >> min(start + length - 1, width - 1) & 1;
    return (a >> start & kept) | (negative ? ~kept : 0);
}
INLINE ulong reverse(ulong a) {
    ulong mask = ~0ul;
    #pragma unroll
    for (int shift = 32; shift; shift /= 2) mask ^= mask << shift, a = (a >> shift & mask) | (a << shift & ~mask);
    return a;
}
INLINE uint look_up(uint a, uint b, uint c, uint table) {
    uint result = 0;
    #pragma unroll
    for (int i = 0; i < 8; i++) result |= table >> i & 1 ? (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) : 0;
    return result;
}
INLINE uint permute(ulong bytes, uint choices) {
    uint result = 0;
    #pragma unroll
    for (int i = 0; i < 4; i++, choices >>= 4) {
        char chosen = bytes >> 8 * (choices & 7);
        result |= (uint)(uchar)(choices & 8 ? chosen >> 7 : chosen) << 8 * i;
    }
    return result;
}
INLINE uint find_set(uint mask, uint at, int nth) {
    if (!nth) return at < 32 && mask >> at & 1 ? at : -1;
    for (uint left = abs(nth); at < 32; at += nth > 0 ? 1 : -1)
        if (mask >> at & 1 && !--left) return at;
    return -1;
}

enum { NEAREST, TO_ZERO, DOWN, UP, ODD };

// F is a floating type, and U the integer of its size. `error` has the sign of the exact result minus `nearest`.
#define ROUNDING(F, U, NAME, SMALLEST, LARGE) \
    INLINE F flush_##NAME(F a) { return fabs(a) < SMALLEST ? a * 0 : a; } \
    INLINE F saturate_##F(F a) { return a > 1 ? 1 : a > 0 ? a : 0; } \
    INLINE F least_##F(F a, F b) { return a == b ? as_##F(as_##U(a) | as_##U(b)) : a < b || b != b ? a : b; } \
    INLINE F rounded_##F(F nearest, bool above, bool below, int mode) { \
        U bits = as_##U(nearest); \
        bool negative = bits >> (8 * sizeof(U) - 1), further = negative ? below : above, nearer = negative ? above : below; \
        if (mode == ODD) return as_##F((U)((bits - nearer) | (further || nearer))); \
        return as_##F((U)(mode == (negative ? DOWN : UP) ? bits + further : bits - nearer)); \
    } \
    INLINE F lost_##F(F a, F b, F sum) { F part = sum - a; return (a - (sum - part)) + (b - part); } \
    INLINE F fma_error_##F(F a, F b, F c, F nearest) { \
        if (isinf(nearest)) return -nearest; \
        int ea, eb, ec; \
        F ma = frexp(a, &ea), mb = frexp(b, &eb), mc = frexp(c, &ec), high = ma * mb; \
        if (high == 0 || (c != 0 && ec - ea - eb > LARGE)) return high; \
        F parts[4] = {fma(ma, mb, -high), high, ldexp(mc, max(ec - ea - eb, -LARGE)), -ldexp(nearest, -ea - eb)}; \
        for (int added = 2; added < 4; added++) \
            for (int i = 0; i < added; i++) { \
                F sum = parts[added] + parts[i]; \
                parts[i] = lost_##F(parts[added], parts[i], sum), parts[added] = sum; \
            } \
        return parts[3] != 0 ? parts[3] : parts[2] != 0 ? parts[2] : parts[1] != 0 ? parts[1] : parts[0]; \
    } \
    INLINE F divide_##F(F a, F b, int mode) { \
        F nearest = a / b, error = isfinite(a) && isfinite(b) && b != 0 ? fma_error_##F(-nearest, b, a, 0) : 0; \
        error = nearest == 0 && isfinite(b) ? a : error; \
        error = isinf(nearest) && isfinite(a) && b != 0 ? -nearest : b < 0 ? -error : error; \
        return rounded_##F(nearest, error > 0, error < 0, mode); \
    } \
    INLINE F root_##F(F a, int mode) { \
        F nearest = sqrt(a), error = isfinite(nearest) ? fma_error_##F(-nearest, nearest, a, 0) : 0; \
        return rounded_##F(nearest, error > 0, error < 0, mode); \
    } \
    WHOLE(F, char, -0x1p7f) WHOLE(F, short, -0x1p15f) WHOLE(F, int, -0x1p31f) WHOLE(F, long, -0x1p63f)

// An exact zero is negative when rounding down, unless both terms are positive zeros.
#define DIRECTED_FMA(F, E, ERROR) \
    INLINE F fma_##F(F a, F b, F c, int mode) { \
        F nearest = mode == DOWN ? -fma(-a, b, -c) : fma(a, b, c); \
        E error = isfinite(a) && isfinite(b) && isfinite(c) ? ERROR(a, b, c, nearest) : 0; \
        return rounded_##F(nearest, error > 0, error < 0, mode); \
    }

#define WHOLE(F, T, LOWEST) \
    INLINE T whole_##T##_##F(F a, T not_a_number) { \
        u##T lowest = (u##T)1 << (8 * sizeof(T) - 1); \
        return a >= -LOWEST ? (T)(lowest - 1) : a > LOWEST ? (T)a : a == a ? (T)lowest : not_a_number; \
    } \
    INLINE u##T whole_u##T##_##F(F a, u##T not_a_number) { \
        return a >= -2 * LOWEST ? (u##T)-1 : a > 0 ? (u##T)a : a == a ? 0 : not_a_number; \
    }

ROUNDING(float, uint, f32, FLT_MIN, 60)
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
UNTYPED(double)
ROUNDING(double, ulong, f64, DBL_MIN, 200)
DIRECTED_FMA(double, double, fma_error_double)
INLINE double fma_error_in_double(double a, double b, double c, double nearest) {
    double sum = a * b + c;
    return sum - nearest + lost_double(a * b, c, sum);
}
DIRECTED_FMA(float, double, fma_error_in_double)
#else
DIRECTED_FMA(float, float, fma_error_float)
#endif

// Where a * b is small beside c, and b is whole, the second fma has the sign of what the first one lost.
INLINE float fma_near(float a, float b, float c, int mode) {
    float nearest = fma(a, b, c), error = fma(a, b, c - nearest);
    return rounded_float(nearest, error > 0, error < 0, mode);
}

// Taylor's series, and no call: a call spills every vector register, or is not vectorised at all.
INLINE float power_of_two(float a) {
    a = a > 160 ? 160 : a < -160 ? -160 : a;
    float shifted = a + 0x1.8p23f, x = a - (shifted - 0x1.8p23f), square = x * x;
    float high = fma(fma(1.5252734e-5f, x, 1.5403530e-4f), square, fma(1.3333558e-3f, x, 9.6181291e-3f));
    float sum = fma(fma(fma(high, square, fma(5.5504109e-2f, x, 0.24022651f)), x, 0.69314718f), x, 1.0f);
    int whole = as_int(as_uint(shifted) - 0x4B400000), part = whole >> 1;
    return sum * as_float((uint)(part + 127) << 23) * as_float((uint)(whole - part + 127) << 23);
}

INLINE float rectify(float a) { return a <= 0 ? 0 : a; }
INLINE float odd(float below, float above) { return as_uint(below) & 1 ? below : above; }
INLINE float flush_f16(float a) { return fabs(a) < 0x1p-14f ? a * 0 : a; }
INLINE ushort flush_f16_bits(ushort a) { return a & 0x7C00 ? a : a & 0x8000; }
#define flush_bf16 flush_f32

INLINE float from_bf16(ushort a) { return as_float((uint)a << 16); }
INLINE float from_f16(ushort a) {
    uint size = a & 0x7FFF;
    uint bits = size < 0x400 ? as_uint(size * 0x1p-24f) : (size << 13) + (size < 0x7C00 ? 112 << 23 : 224 << 23);
    return as_float(bits | (uint)(a & 0x8000) << 16);
}
// Drops `count` bits of a magnitude.
INLINE uint shortened(uint size, uint count, bool negative, int mode) {
    uint all = (1u << count) - 1;
    return (size + (mode == NEAREST ? all / 2 + (size >> count & 1) : mode == (negative ? DOWN : UP) ? all : 0)) >> count;
}
INLINE ushort to_bf16(float a, int mode) {
    uint sign = as_uint(a) >> 31;
    return a != a ? 0x7FFF : sign << 15 | shortened(as_uint(a) & 0x7FFFFFFF, 16, sign, mode);
}
INLINE ushort to_f16(float a, int mode) {
    uint sign = as_uint(a) >> 31, size = as_uint(a) & 0x7FFFFFFF, exponent = size >> 23;
    uint small = shortened((size & 0x7FFFFF) | (exponent ? 0x800000 : 0), min(126 - min(exponent, 112u), 26u), sign, mode);
    uint large = shortened(min(size, 0x477FFFFFu) - (112 << 23), 13, sign, mode);
    return a != a ? 0x7FFF : sign << 15 | (size == 0x7F800000 ? 0x7C00 : exponent < 113 ? small : large);
}
