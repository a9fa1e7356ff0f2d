"""Stage 1: edit Dynamo's graph, so that it means what eager mode does and regions can grow."""
