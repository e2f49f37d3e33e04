"""What the compiler knows about processors, as data."""

from dataclasses import dataclass

KIB = 1024


@dataclass(frozen=True)
class VectorUnit:
    """A family of vector instructions, with the LLVM features that code for it may use."""

    name: str
    architecture: str
    vector_bytes: int
    registers: int
    features: frozenset[str]
    has_masks: bool  # whether a load can skip lanes at no great cost
    # The independent sums that keep the multiply-add units busy: two units with a latency of four,
    # and some slack.
    least_sums: int = 10
    multiplies_by_lane: bool = False  # in place of broadcasting a factor first

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or self.architecture == "aarch64"

    def tallest_tile(self, width: int, spare: int = 0) -> int:
        """How many rows of sums, each `width` vectors wide, stay in registers.

        Beside them lie one row of the other matrix, and the rows' factors: one at a time if they
        are broadcast, and otherwise all, since LLVM loads them ahead.
        """
        free = self.registers - width - spare
        return free // (width + 1) if self.multiplies_by_lane else (free - 1) // width


_SSE4 = frozenset({"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"})
_AVX2 = _SSE4 | {"avx", "avx2", "fma", "f16c", "bmi", "bmi2"}
_AVX512 = _AVX2 | {"avx512f", "avx512vl", "avx512bw", "avx512dq"}

SSE2 = VectorUnit("SSE2", "x86_64", 16, 16, frozenset(), has_masks=False)
SSE4 = VectorUnit("SSE4.2", "x86_64", 16, 16, _SSE4, has_masks=False)
AVX2 = VectorUnit("AVX2", "x86_64", 32, 16, _AVX2, has_masks=True)
AVX512 = VectorUnit("AVX-512", "x86_64", 64, 32, _AVX512, has_masks=True)
# Arm's larger cores have four multiply-add units.
NEON = VectorUnit(
    "NEON", "aarch64", 16, 32, frozenset(), has_masks=False, least_sums=16, multiplies_by_lane=True
)

# Best first.
VECTOR_UNITS = (AVX512, AVX2, SSE4, SSE2, NEON)


@dataclass(frozen=True)
class Processor:
    vector_unit: VectorUnit
    level1_bytes: int = 32 * KIB
    level2_bytes: int = 512 * KIB
    # Features beyond the unit's. Code needs one only if it uses a dot product that takes it.
    extensions: frozenset[str] = frozenset()


def _family(
    names: str, unit: VectorUnit, level1: int, level2: int, *extensions: str
) -> dict[str, Processor]:
    processor = Processor(unit, level1 * KIB, level2 * KIB, frozenset(extensions))
    return dict.fromkeys(names.split(), processor)


_VNNI_AND_BF16 = ("avx512vnni", "avx512bf16")
# These have two vector adders beside their two multiply-add units, and can use all four at once.
WITH_SPARE_ADDERS = frozenset({"znver3", "znver4", "znver5"})
# Keyed by LLVM's names. LLVM ends the process on a name that it lacks, so only these reach it.
PROCESSORS = {
    **_family("x86-64 core2 penryn", SSE2, 32, 256),
    **_family("x86-64-v2 nehalem corei7 westmere sandybridge corei7-avx", SSE4, 32, 256),
    **_family("ivybridge core-avx-i silvermont goldmont goldmont-plus tremont", SSE4, 32, 256),
    **_family("x86-64-v3 haswell core-avx2 broadwell skylake", AVX2, 32, 256),
    **_family("alderlake raptorlake meteorlake", AVX2, 32, 1024, "avxvnni"),
    **_family("arrowlake lunarlake pantherlake", AVX2, 32, 1024, "avxvnni"),
    **_family("gracemont sierraforest", AVX2, 32, 512, "avxvnni"),
    **_family("znver1 znver2 znver3", AVX2, 32, 512),
    **_family("x86-64-v4 skylake-avx512 skx", AVX512, 32, 1024),
    **_family("cannonlake", AVX512, 32, 512),
    **_family("cascadelake", AVX512, 32, 1024, "avx512vnni"),
    **_family("icelake-client rocketlake", AVX512, 32, 512, "avx512vnni"),
    **_family("icelake-server tigerlake", AVX512, 48, 1024, "avx512vnni"),
    **_family("cooperlake znver4", AVX512, 32, 1024, *_VNNI_AND_BF16),
    **_family("znver5", AVX512, 48, 1024, *_VNNI_AND_BF16),
    **_family("sapphirerapids emeraldrapids graniterapids", AVX512, 48, 2048, *_VNNI_AND_BF16),
    **_family("generic cortex-a53 cortex-a57 cortex-a72 cortex-a73", NEON, 32, 256),
    **_family("cortex-a55", NEON, 32, 256, "dotprod"),
    **_family("cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-x1", NEON, 64, 512, "dotprod"),
    **_family("neoverse-n1", NEON, 64, 1024, "dotprod"),
    **_family("neoverse-n2 neoverse-v1 neoverse-v2 ampere1", NEON, 64, 1024, "dotprod", "bf16"),
    **_family("apple-m1 apple-m2 apple-m3 apple-m4", NEON, 128, 2048, "dotprod"),
}

# NVIDIA's architectures, each with the number of multiprocessors in a typical GPU.
CUDA_UNITS = {
    75: 40, 80: 108, 86: 72, 87: 16, 89: 76, 90: 132,
    100: 148, 103: 148, 110: 20, 120: 84, 121: 48,
}  # fmt: skip
