// One result per element, and one vector per work-item.

kernel void run(KERNEL_PARAMETERS) {
  const ulong item = get_global_id(0), row = 0;
  if (item >= a.items) return;
  const Span span = span_of(item, g->elements);
  PROCESS
}
