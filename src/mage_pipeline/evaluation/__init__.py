"""How well an agent does, episode by episode."""
