// Numbering the parts of the tokens that several items have.
//
// They are merged in the order of their numbers, which depends on neither the queue nor the timing of this kernel.
#pragma once
#include "tiles.cuh"

// For a step in which each token is in one tile. An item then derives its queries' parts.
DEVICE void number_parts(const Items &items) {
  auto stored_parts = [&](int tile) {
    return items[tile].num_parts > 1 ? items[tile].num_parts * items[tile].num_queries : 0;
  };
  scan(items.num_tiles, stored_parts, [&](int tile, i64, i64 before) { items[tile].first_part = before; });
  for_each(items.count - items.num_tiles, [&](int i) {
    Item &piece = items[items.num_tiles + i];
    piece.first_part = items[piece.tile].first_part;
    piece.num_parts = items[piece.tile].num_parts;
  });
}

// For any step. Each item gets its own run in the list of queries.
DEVICE void list_queries(const Items &items) {
  const Job &job = items.job;
  Query *queries = job.work.queries;
  const int num_queries = prefix_sums(items.count, [&](int index) { return items[index].num_queries; }, job.sums);

  // The queries of one *result*, which is a token in a section, are linked in any order.
  const int num_results = job.sections * job.num_tokens;
  for_each(num_results, [&](int result) { job.latest_query[result] = NONE; });
  for_each(num_queries, [&](int query) {
    const int index = run_at(job.sums, items.count, query);
    const int token = job.tokens[items[index].first_query + query - job.sums[index]];
    const int result = items.section(index) * job.num_tokens + token;
    queries[query].token = result;  // for now
    job.earlier_query[query] = atomicExch(job.latest_query + result, query);
  });
  auto count_before = [&](int result, int limit) {
    int count = 0;
    for (int query = job.latest_query[result]; query != NONE; query = job.earlier_query[query]) count += query < limit;
    return count;
  };

  auto stored_parts = [&](int result) {
    const int count = count_before(result, num_queries);
    return count > 1 ? count : 0;
  };
  scan(num_results, stored_parts, [&](int result, i64, i64 before) { job.first_parts[result] = before; });
  for_each(num_queries, [&](int query) {
    const int result = queries[query].token;
    const int first_part = job.first_parts[result];
    const int part = first_part + count_before(result, query);
    queries[query] = {result % job.num_tokens, part, first_part, count_before(result, num_queries)};
  });
  for_each(items.count, [&](int index) {
    items[index].first_query = job.sums[index];
    items[index].num_parts = LISTED;
  });
}
