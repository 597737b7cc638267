"""Count primes on two cores. Run it with plain python, or inside an instance."""

import flux


def is_prime(number):
    return number > 1 and all(number % divisor for divisor in range(2, int(number**0.5) + 1))


with flux.FunctionExecutor(max_workers=2) as executor:
    print(sum(executor.map(is_prime, range(10_000))), "primes")
