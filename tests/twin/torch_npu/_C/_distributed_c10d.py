class ProcessGroupHCCL:
    class Options:
        pass
