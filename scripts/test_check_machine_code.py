"""Listings that the machine-code check must reject, each one edit away from one that passes."""

import unittest

from check_machine_code import faults, kernels_in

# Queries are loaded once. Weights are computed before the loop and again at its end, and the
# barrier's spin lies out of line, past the exit.
SOUND = """
  Value: function: sm90_example_plain(0xf) register count: 168
.nv.info.sm90_example_plain
  Attribute: EIATTR_MAX_THREADS
  Value: 0x180 0x1 0x1
Function : sm90_example_plain
  /*0000*/      LDL R2, [R1] ;
  /*0010*/      LDSM.16.M88.4 R100, [R2] ;
  /*0020*/      F2FP.BF16.F32.PACK_AB R104, R25, R24 ;
  /*0030*/ @!P0 BRA 0xc0 ;
  /*0040*/      HGMMA.64x64x16.F32.BF16 R24, R100, gdesc[UR4], RZ, !UPT ;
  /*0050*/      HGMMA.64x64x16.F32.BF16 R56, R104, gdesc[UR8], R56, gsb0 ;
  /*0060*/      MUFU.EX2 R24, R24 ;
  /*0070*/      F2FP.BF16.F32.PACK_AB R104, R25, R24 ;
  /*0080*/  @P1 BRA 0x30 ;
  /*0090*/      STL [R1], R2 ;
  /*00a0*/  @P2 BRA 0x0 ;
  /*00b0*/      EXIT ;
  /*00c0*/      NOP ;
  /*00d0*/ @!P0 BRA 0xc0 ;
  /*00e0*/      BRA 0x40 ;
  /*00f0*/      USETMAXREG.DEALLOC.CTAPOOL 0x28 ;
  /*0100*/      USETMAXREG.TRY_ALLOC.CTAPOOL UP0, 0xe8 ;
"""


def report(listing):
    return [fault for kernel in kernels_in(listing) for fault in faults(kernel)]


class Faults(unittest.TestCase):
    def test_a_sound_kernel_passes(self):
        self.assertEqual(report(SOUND), [])

    def test_each_fault_is_found(self):
        for before, after, fault in [
            ("HGMMA", "HMMA", "no loop holds HGMMA"),
            ("sm90_", "sm80_", "no loop holds HMMA"),
            ("RZ, !UPT", "RZ, !UPT, gsb0", "its wgmma are serialised"),
            ("MUFU.EX2 R24, R24", "LDL R3, [R1]", "1 spills in the math loop at 0x30"),
            ("NOP", "STL [R1], R3", "1 spills in the math loop at 0x30"),
            ("MUFU.EX2 R24", "MUFU.EX2 R102", "the loop overwrites R102, an operand at 0x40"),
            ("MUFU.EX2 R24", "CS2R R99", "the loop overwrites R100, an operand at 0x40"),
            ("BF16 R56", "BF16 R72", "the loop overwrites R100, an operand at 0x40"),
            ("MUFU.EX2", "MUFU.TANH", "softcap is in a plain kernel"),
            ("NOP", "IMAD R3, R3, 0x7feb352d, RZ", "dropout is in a plain kernel"),
            ("0xe8", "0xf0", "3 warpgroups want 520 registers, but start with 168 each"),
            ("168", "160", "3 warpgroups want 504 registers, but start with 160 each"),
            ("USETMAXREG", "NOP", "it does not redistribute a known number of registers"),
            ("_plain", "_general", "softcap is missing"),
        ]:
            with self.subTest(fault):
                self.assertIn(fault, report(SOUND.replace(before, after)))


if __name__ == "__main__":
    unittest.main()
