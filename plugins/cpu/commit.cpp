// Copies kept rows from the branch into pages.
#include "kv.h"
#include "ops.h"

namespace ISA {

void commit(Tape& tape, const Fields& fields) {
  const Move* moves = fields.data<Move>("moves");
  const Branch branch(fields);
  const Pool pool(fields);
  tape.add_step(fields.integer("batch") * pool.layers, [=](int task, Scratch) {
    const Move& move = moves[task / pool.layers];
    const int layer = task % pool.layers;
    for (int head = 0; head < pool.kv_heads; head++) {
      for (int i = 0; i < move.count; i++) {
        const int position = move.position + i, at = move.branch + i;
        pool.block(move.slot, position, layer, head)
            .put(position % PAGE, branch.key(layer, at, head), branch.value(layer, at, head));
      }
    }
  });
}

}  // namespace ISA
