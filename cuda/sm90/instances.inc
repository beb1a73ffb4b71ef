// The sm_90 kernels that are built. `Instance` in instance.h explains the fields.
//
// Two query tiles use their keys faster than L2 can bring them, so a forward kernel has three where
// the registers allow. With a second slot of queries, short items follow each other without a gap.
// A narrow window wastes less of a short step, and its items are so short that they need a fourth
// warpgroup to cover each other's waits.

FORWARD(64, 64, plain, .tiles = 3, .keys = 128, .warps = 16, .kib = 227,
        .query_slots = 3, .key_slots = 4, .value_slots = 4)
FORWARD(64, 64, narrow, .tiles = 4, .keys = 64, .warps = 20, .kib = 227,
        .query_slots = 3, .key_slots = 7, .value_slots = 7)
FORWARD(64, 64, general, .tiles = 3, .keys = 128, .warps = 16, .kib = 227,
        .query_slots = 3, .key_slots = 4, .value_slots = 4)
FORWARD(128, 128, plain, .tiles = 3, .keys = 80, .warps = 16, .kib = 227,
        .query_slots = 2, .key_slots = 3, .value_slots = 3)
FORWARD(128, 128, general, .tiles = 3, .keys = 64, .warps = 16, .kib = 227,
        .query_slots = 2, .key_slots = 4, .value_slots = 4)
FORWARD(192, 128, plain, .tiles = 3, .keys = 64, .warps = 16, .kib = 227,
        .query_slots = 2, .key_slots = 2, .value_slots = 2)
FORWARD(256, 256, plain, .tiles = 2, .keys = 80, .warps = 12, .kib = 227,
        .query_slots = 1, .key_slots = 2, .value_slots = 2)
FORWARD(256, 256, general, .tiles = 2, .keys = 80, .warps = 12, .kib = 227,
        .query_slots = 1, .key_slots = 2, .value_slots = 2)
FORWARD(512, 512, plain, .tiles = 2, .keys = 32, .warps = 12, .kib = 227,
        .query_slots = 1, .key_slots = 2, .value_slots = 2)
FORWARD(512, 512, general, .tiles = 2, .keys = 32, .warps = 12, .kib = 227,
        .query_slots = 1, .key_slots = 2, .value_slots = 2)

// At head dim 192 dK and dV leave a score group too few registers for the options, so that variant
// runs on the rows for 256.
BACKWARD_FUSED(64, 64, plain, .tiles = 1, .keys = 128, .warps = 16, .kib = 227,
               .query_slots = 4, .key_slots = 2, .value_slots = 2, .d_out_slots = 4, .d_q_slots = 2,
               .score_groups = 2, .score_keys = 128, .score_registers = 160, .gradient_registers = 160)
BACKWARD_FUSED(64, 64, general, .tiles = 1, .keys = 128, .warps = 16, .kib = 227,
               .query_slots = 4, .key_slots = 2, .value_slots = 2, .d_out_slots = 4, .d_q_slots = 2,
               .score_groups = 2, .score_keys = 64, .score_registers = 160, .gradient_registers = 160)
BACKWARD_FUSED(128, 128, plain, .tiles = 1, .keys = 128, .warps = 16, .kib = 227,
               .query_slots = 2, .key_slots = 2, .value_slots = 1, .d_out_slots = 2, .d_q_slots = 2,
               .score_groups = 1, .score_keys = 128, .score_registers = 168, .gradient_registers = 160)
BACKWARD_FUSED(128, 128, general, .tiles = 1, .keys = 128, .warps = 16, .kib = 227,
               .query_slots = 2, .key_slots = 2, .value_slots = 1, .d_out_slots = 2, .d_q_slots = 2,
               .score_groups = 1, .score_keys = 64, .score_registers = 168, .gradient_registers = 160)
BACKWARD_FUSED(192, 128, plain, .tiles = 1, .keys = 128, .warps = 16, .kib = 227,
               .query_slots = 2, .key_slots = 1, .value_slots = 1, .d_out_slots = 1, .d_q_slots = 3,
               .score_groups = 1, .score_keys = 64, .score_registers = 104, .gradient_registers = 192)
BACKWARD_FUSED(256, 256, plain, .tiles = 1, .keys = 64, .warps = 16, .kib = 227,
               .query_slots = 2, .key_slots = 1, .value_slots = 1, .d_out_slots = 1, .d_q_slots = 3,
               .score_groups = 1, .score_keys = 64, .score_registers = 160, .gradient_registers = 160)
BACKWARD_FUSED(256, 256, general, .tiles = 1, .keys = 64, .warps = 16, .kib = 227,
               .query_slots = 2, .key_slots = 1, .value_slots = 1, .d_out_slots = 1, .d_q_slots = 3,
               .score_groups = 1, .score_keys = 64, .score_registers = 160, .gradient_registers = 160)

// At head dim 512 the registers hold dK and dV of 32 keys, which is too few for wgmma. These are
// sm_80's kernel.
BACKWARD_ROOMY(512, 512, plain, .tiles = 1, .keys = 32, .warps = 8, .kib = 201,
               .step_rows = 64, .key_sharers = 4, .score_columns = 16, .query_slots = 1)
BACKWARD_ROOMY(512, 512, general, .tiles = 1, .keys = 32, .warps = 8, .kib = 201,
               .step_rows = 64, .key_sharers = 4, .score_columns = 16, .query_slots = 1)
