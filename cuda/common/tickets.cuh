// The order in which a fused backward pass adds to a query tile's dQ.
//
// The items that meet the tile add to its f32 sums one after another, so the result is repeatable.
// That order is the order of claims, so a block only ever waits for a running one. The last
// contributor writes dQ itself. Hence no kernel has to run afterwards, and a tile with one
// contributor has no sums at all.
//
// The pieces of a forward item take turns by the same tickets.
#pragma once

#include "common/work.cuh"

DEVICE int* ticket_of(const AttentionParams& params, QueryTile tile) {
  return params.tickets + tile.slot(params.packing);
}

// One thread waits for the previous contributor. The last leaves 0, for the next launch.
DEVICE void await_ticket(const AttentionParams& params, QueryTile tile, int after, int ticket) {
  if (after == 0) return;
  int* last_ticket = ticket_of(params, tile);
  while (load_acquire(last_ticket) != after) {
  }
  if (ticket == 0) store_global(last_ticket, 0);
}

DEVICE void leave_ticket(const AttentionParams& params, QueryTile tile, int ticket) {
  store_release(ticket_of(params, tile), ticket);
}
