openapi: 3.0.3
info: {title: Pets 宠物, version: 2024-01-31}
servers:
  - url: https://{host}/v1/
    variables:
      host: {default: site.test}
paths:
  /pets:
    get:
      operationId: pets/list
      summary: List the pets 宠物.
      tags: [browse]
      parameters:
        - {name: born, in: query, schema: {type: string, enum: [2024-01-31, NO, on, 12:30, 012]}}
        - {name: limit, in: query, schema: {type: integer, minimum: 0, exclusiveMinimum: true}}
        - {name: X-Api-Key, in: header, required: true, schema: {type: string}}
      responses:
        200: {description: The pets.}
    post:
      operationId: save
      requestBody:
        required: true
        content:
          application/xml: {}
          application/json:
            schema: {$ref: "#/components/schemas/Pet"}
  /pets/{id}:
    parameters:
      - $ref: "#/components/parameters/Id"
    get:
      parameters:
        - {name: id, in: query, schema: &text {type: string}}
        - {name: id, in: header, schema: {<<: *text, maxLength: 9}}
        - {name: id, in: cookie, schema: *text}
    put:
      operationId: save
      requestBody:
        content:
          application/x-www-form-urlencoded:
            schema: {type: object}
            encoding:
              owner: {style: deepObject}
    delete:
      operationId: removePet
components:
  parameters:
    Id: {name: id, in: path, required: true, schema: {type: string}}
  schemas:
    Pet:
      type: object
      required: [id, name]
      properties:
        id: {type: integer, readOnly: true}
        name: {type: string, pattern: '^\p{L}+$'}
        nullable: {type: string, nullable: true, enum: [a]}
        mother:
          nullable: true
          allOf: [{$ref: "#/components/schemas/Pet"}]
