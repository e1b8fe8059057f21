def memcpy(*_):
    raise NotImplementedError("the twin has no sleep mode")
