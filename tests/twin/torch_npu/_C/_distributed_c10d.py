class ProcessGroupHCCL:
    pass
