class Stream:
    pass


class Event:
    pass


class ExternalEvent:
    pass
