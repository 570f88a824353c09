class Violation(Exception):
    def __init__(self, rule, why):
        super().__init__(f"{rule}: {why}")
        self.rule = rule
