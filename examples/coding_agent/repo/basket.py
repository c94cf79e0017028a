"""Prices a shopping basket, in cents."""

FREE_SHIPPING_FROM = 5000
SHIPPING = 495


def total(prices: list[int]) -> int:
    goods = sum(prices)
    if goods > FREE_SHIPPING_FROM:
        return goods
    return goods + SHIPPING
