_unpack_meta_list = None


class _NpuGraphConverter:
    pass
