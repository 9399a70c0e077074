def letters(completion):
    return sum("a" <= c <= "z" for c in completion) / 6
