"""From the images of a request to rows of its prompt. Pillow is imported only when there is one."""
