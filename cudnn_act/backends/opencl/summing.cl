// Results per element, and sums over some axes.
//
// A work-item owns one part of the totals at one place, and adds its terms in a fixed order, so
// the result repeats bit for bit. Lanes run along the innermost axis. If that is summed, a place is
// a row and each step takes a vector of it; if it is kept, a place is a vector and each step a row.

// A sum with the rounding errors of its additions, so that a long one loses no accuracy.
typedef struct {
  real sum, error;
} Total;

INLINE Total add(Total total, real term) {
  const real sum = total.sum + term, taken = sum - total.sum;
  return (Total){sum, total.error + ((total.sum - (sum - taken)) + (term - taken))};
}

// With `across`, the first lane gets the total of all.
INLINE real finish(Total total, bool across) {
  // An infinite sum has NaN for its error.
  const real sum = total.error == total.error ? total.sum + total.error : total.sum;
  if (!across) return sum;
  scalar lanes[LANES];
  VECTOR(vstore)(sum, 0, lanes);
  for (int apart = LANES / 2; apart; apart /= 2)
    for (int lane = 0; lane < apart; ++lane) lanes[lane] += lanes[lane + apart];
  return (real)lanes[0];
}

#define STORE_TOTAL(k, TYPE)                                                 \
  store_##TYPE(ROW(k) + part * g->totals * sizeof(scalar), WALK(k, 0), span, \
               finish(totals[k - INPUTS - OUTPUTS], across));

kernel void run(KERNEL_PARAMETERS) {
  const ulong item = get_global_id(0);
  if (item >= a.items) return;

  // Neighbouring work-items must touch neighbouring memory.
  const bool across = g->lanes_summed;
  const ulong place = across ? item / g->parts : item % g->places;
  const ulong part = across ? item % g->parts : item / g->places;

  Total totals[SUMS];
  for (int n = 0; n < SUMS; ++n) totals[n] = (Total){(real)0, (real)0};

  ulong step = part * g->part_stride;
  for (ulong left = g->share; left && step < g->steps; --left, step += g->step_stride) {
    const ulong row = across ? place : step;
    const Span span = span_of(across ? step : place, g->elements);
    PROCESS
    const truth live = lanes_in(span);
    for (int n = 0; n < SUMS; ++n) totals[n] = add(totals[n], live ? out[OUTPUTS + n] : (real)0);
  }

  const ulong row = across ? place : 0;
  const Span span = across ? (Span){0, 1} : span_of(place, g->elements);
  EACH_SUM(STORE_TOTAL)
}
