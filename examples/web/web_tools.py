"""The chat's tools. Their figures are made up."""


def forecast(city: str) -> dict:
    """Get tomorrow's weather in a city."""
    return {"city": city, "morning": "14 °C, rain", "afternoon": "19 °C, clearing"}


def book_table(restaurant: str, people: int, time: str) -> str:
    """Book a table at a restaurant."""
    return f"Booked: a table for {people} at {restaurant}, at {time}."
