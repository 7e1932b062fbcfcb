"""The GPU kit: `assemble` makes the folder, and `main` is what runs on the GPU host."""
