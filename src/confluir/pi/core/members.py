"""`pi.surface` gives this class its methods. The stub beside this file lists them for editors."""


class Members:
    pass
