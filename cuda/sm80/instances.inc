// The sm_80 kernels that are built. `Instance` in instance.h explains the fields.

// Up to 99 KiB fits every GPU, and with up to 81 an A100 runs two blocks at once. The general
// variant's options need registers of their own, so its steps are smaller.

FORWARD(64, 64, plain, .tiles = 2, .keys = 64, .warps = 4, .kib = 32)
FORWARD(64, 64, general, .tiles = 2, .keys = 32, .warps = 4, .kib = 32)
FORWARD(128, 128, plain, .tiles = 2, .keys = 64, .warps = 4, .kib = 64)
FORWARD(128, 128, general, .tiles = 2, .keys = 32, .warps = 4, .kib = 64)
FORWARD(192, 128, plain, .tiles = 2, .keys = 48, .warps = 4, .kib = 78)
FORWARD(192, 128, general, .tiles = 2, .keys = 32, .warps = 4, .kib = 78)
FORWARD(256, 256, plain, .tiles = 1, .keys = 48, .warps = 4, .kib = 80)
FORWARD(256, 256, general, .tiles = 1, .keys = 32, .warps = 4, .kib = 80)
FORWARD(512, 512, plain, .tiles = 1, .keys = 16, .warps = 4, .kib = 88)
FORWARD(512, 512, general, .tiles = 1, .keys = 16, .warps = 4, .kib = 88)

BACKWARD_QUERIES(64, 64, plain, .tiles = 2, .keys = 48, .warps = 4, .kib = 44)
BACKWARD_QUERIES(64, 64, general, .tiles = 2, .keys = 32, .warps = 4, .kib = 44)
BACKWARD_QUERIES(128, 128, plain, .tiles = 2, .keys = 32, .warps = 4, .kib = 80)
BACKWARD_QUERIES(128, 128, general, .tiles = 2, .keys = 16, .warps = 4, .kib = 80)
BACKWARD_QUERIES(192, 128, plain, .tiles = 1, .keys = 64, .warps = 4, .kib = 80)
BACKWARD_QUERIES(192, 128, general, .tiles = 1, .keys = 32, .warps = 4, .kib = 80)
BACKWARD_QUERIES(256, 256, plain, .tiles = 1, .keys = 32, .warps = 4, .kib = 96)
BACKWARD_QUERIES(256, 256, general, .tiles = 1, .keys = 32, .warps = 4, .kib = 96)

// These come first, so they run wherever they fit: on an A100, and on data-centre GPUs since.
BACKWARD_ROOMY(128, 128, plain, .tiles = 1, .keys = 128, .warps = 8, .kib = 162,
               .step_rows = 64, .key_sharers = 2, .score_columns = 32, .query_slots = 2)
BACKWARD_ROOMY(192, 128, plain, .tiles = 1, .keys = 128, .warps = 8, .kib = 137,
               .step_rows = 64, .key_sharers = 1, .score_columns = 32, .query_slots = 1)
BACKWARD_ROOMY(256, 256, plain, .tiles = 1, .keys = 64, .warps = 8, .kib = 145,
               .step_rows = 64, .key_sharers = 4, .score_columns = 16, .query_slots = 1)
BACKWARD_ROOMY(256, 256, general, .tiles = 1, .keys = 64, .warps = 8, .kib = 145,
               .step_rows = 64, .key_sharers = 4, .score_columns = 16, .query_slots = 1)
BACKWARD_ROOMY(512, 512, plain, .tiles = 1, .keys = 32, .warps = 8, .kib = 133,
               .step_rows = 32, .key_sharers = 4, .score_columns = 16, .query_slots = 1)

BACKWARD_FUSED(64, 64, plain, .tiles = 1, .keys = 128, .warps = 4, .kib = 65,
               .step_rows = 64, .key_sharers = 1, .score_columns = 32, .query_slots = 1)
BACKWARD_FUSED(64, 64, general, .tiles = 1, .keys = 128, .warps = 4, .kib = 65,
               .step_rows = 64, .key_sharers = 1, .score_columns = 16, .query_slots = 1)
BACKWARD_FUSED(128, 128, plain, .tiles = 1, .keys = 128, .warps = 8, .kib = 89,
               .step_rows = 32, .key_sharers = 1, .score_columns = 32, .query_slots = 1)
BACKWARD_FUSED(128, 128, general, .tiles = 1, .keys = 128, .warps = 8, .kib = 89,
               .step_rows = 32, .key_sharers = 1, .score_columns = 32, .query_slots = 1)
BACKWARD_FUSED(192, 128, plain, .tiles = 1, .keys = 64, .warps = 8, .kib = 89,
               .step_rows = 32, .key_sharers = 2, .score_columns = 16, .query_slots = 2)
BACKWARD_FUSED(192, 128, general, .tiles = 1, .keys = 64, .warps = 8, .kib = 89,
               .step_rows = 32, .key_sharers = 2, .score_columns = 16, .query_slots = 2)
BACKWARD_FUSED(256, 256, plain, .tiles = 1, .keys = 64, .warps = 8, .kib = 85,
               .step_rows = 16, .key_sharers = 2, .score_columns = 16, .query_slots = 1)
BACKWARD_FUSED(256, 256, general, .tiles = 1, .keys = 64, .warps = 8, .kib = 85,
               .step_rows = 16, .key_sharers = 2, .score_columns = 16, .query_slots = 1)
BACKWARD_FUSED(512, 512, plain, .tiles = 1, .keys = 32, .warps = 8, .kib = 99,
               .step_rows = 16, .key_sharers = 4, .score_columns = 16, .query_slots = 1)
BACKWARD_FUSED(512, 512, general, .tiles = 1, .keys = 32, .warps = 8, .kib = 99,
               .step_rows = 16, .key_sharers = 4, .score_columns = 16, .query_slots = 1)
