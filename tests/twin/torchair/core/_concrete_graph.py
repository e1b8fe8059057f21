_is_symlist = None
