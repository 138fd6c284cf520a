"""Views with controls, which measure or generate as they are used."""
